// Finds the children of a Python container that a walk over live objects has to visit. A vocabulary or a list
// of a million records holds no tensor, and Python would take seconds to find that out.
#include <unordered_map>

#include "bindings.h"

namespace ferry::python {
namespace {

/// How the sieve treats the instances of a class.
enum class Contents : std::uint8_t {
  nothing,   ///< A walk never enters them.
  builtin,   ///< They are built-in containers, which may be iterated without running a user's code.
  record,    ///< They hold attributes, and also items if the class derives from dict, list or tuple.
  array,     ///< They are numpy arrays, which matter only if their elements are objects.
  relevant,  ///< A walk visits them whatever they hold.
};

class Sieve {
 public:
  /// `describe(cls)` returns the class's Contents, whether its instances have a `__dict__`, and the getters
  /// of its slots. A record is relevant if it has one of `attributes`, whatever the value is.
  Sieve(nb::callable describe, std::vector<nb::str> attributes)
      : describe_(std::move(describe)), attributes_(std::move(attributes)) {}

  /// Returns (position, item) for each relevant item. Without `deep`, any holder that is not empty counts.
  nb::list items(const nb::iterable& values, bool deep) {
    nb::list found;
    std::size_t position = 0;
    for (const nb::handle value : values) {
      if (passes(value, deep)) found.append(nb::make_tuple(position, value));
      ++position;
    }
    return found;
  }

  /// Returns (position, key, value) for each pair whose key or value is relevant.
  nb::list entries(const nb::iterable& pairs, bool deep) {
    nb::list found;
    std::size_t position = 0;
    for (const nb::handle pair : pairs) {
      const auto both = nb::cast<nb::tuple>(pair);
      if (passes(both[1], deep) || passes(both[0], deep))
        found.append(nb::make_tuple(position, both[0], both[1]));
      ++position;
    }
    return found;
  }

  [[nodiscard]] bool passes(nb::handle value, bool deep) {
    const std::optional<bool> known = known_answer(value);
    return known ? *known : !deep || search(value);
  }

  /// True if a value of `fields` is relevant, other than those under the `ignored` names.
  [[nodiscard]] bool has_attributes(const nb::dict& fields, const nb::tuple& ignored) {
    for (const auto [name, value] : fields) {
      if (known_answer(value) == false) continue;
      if (PySequence_Contains(ignored.ptr(), name.ptr()) != 1 && passes(value, true)) return true;
    }
    return false;
  }

  /// Lets go of the relevant objects, which a move may replace. What is known to be irrelevant stays known.
  void release() {
    levels_.clear();
    pending_.clear();
    std::erase_if(answers_, [](const auto& entry) { return entry.second.is_relevant; });
  }

 private:
  struct Class {
    nb::object type;  ///< Holding it stops its address from being reused.
    Contents contents = Contents::relevant;
    bool has_dict = false;
    std::vector<nb::object> slots;
  };

  struct Answer {
    nb::object holder;
    bool is_relevant = false;
  };

  /// A holder that is being searched. Its unsearched children are those of `pending_` from `first_child` on.
  struct Level {
    nb::object holder;
    std::size_t first_child = 0;
    std::uint64_t visits_before = 0;
    bool is_remembered = false;
  };

  /// A holder that takes fewer visits is quicker to search again than to remember.
  static constexpr std::uint64_t kManyVisits = 64;

  const Class& class_of(nb::handle value) {
    const nb::handle type = value.type();
    if (const auto found = classes_.find(type.ptr()); found != classes_.end()) return found->second;
    auto [contents, has_dict, slots] =
        nb::cast<std::tuple<Contents, bool, std::vector<nb::object>>>(describe_(type));
    return classes_[type.ptr()] = {nb::borrow(type), contents, has_dict, std::move(slots)};
  }

  /// Returns whether the value is relevant, or nothing if that takes a search.
  std::optional<bool> known_answer(nb::handle value) {
    const Contents contents = class_of(value).contents;
    if (contents == Contents::nothing || contents == Contents::relevant)
      return contents == Contents::relevant;
    if (contents == Contents::array) return nb::cast<bool>(value.attr("dtype").attr("hasobject"));
    if (contents == Contents::builtin && nb::len(value) == 0) return false;
    const auto found = answers_.find(value.ptr());
    return found == answers_.end() ? std::nullopt : std::optional(found->second.is_relevant);
  }

  /// Searches depth first, without recursion. At the first relevant object, all that encloses it is relevant.
  bool search(nb::handle root) {
    levels_.clear();
    pending_.clear();
    bool found = enter(nb::borrow(root));
    while (!found && !levels_.empty()) {
      if (const Level& level = levels_.back(); pending_.size() == level.first_child) {
        if (level.is_remembered || visits_ - level.visits_before >= kManyVisits)
          remember(level.holder, false);
        levels_.pop_back();
        continue;
      }
      nb::object next = std::move(pending_.back());
      pending_.pop_back();
      const std::optional<bool> known = known_answer(next);
      found = known ? *known : enter(std::move(next));
    }
    // Only a chain needs remembering: a walk would search it again from each of its links.
    if (levels_.size() > 1) {
      for (const Level& level : levels_) remember(level.holder, true);
    }
    return found;
  }

  /// Starts a level for the holder, and returns true if one of its own children is known to be relevant.
  bool enter(nb::object holder) {
    // One reference is that of its own holder, and one is ours. A cycle through the root is caught next time.
    const bool is_shared = !levels_.empty() && Py_REFCNT(holder.ptr()) > 2;
    Level& level = levels_.emplace_back(Level{std::move(holder), pending_.size(), visits_});
    const bool found = any_child(level.holder, [this](nb::handle child) {
      ++visits_;
      const std::optional<bool> known = known_answer(child);
      if (!known) pending_.push_back(nb::borrow(child));
      return known.value_or(false);
    });
    // A cycle leads back to a shared holder. That matters only if it is immutable, and so may be rebuilt.
    level.is_remembered = is_shared && pending_.size() > level.first_child;
    if (level.is_remembered)
      remember(level.holder, PyTuple_Check(level.holder.ptr()) || PyFrozenSet_Check(level.holder.ptr()));
    return found;
  }

  template <typename Test>
  bool any_child(nb::handle holder, const Test& test) {
    const Class& type = class_of(holder);
    if (any_item(holder, type, test)) return true;
    for (const nb::object& getter : type.slots) {
      const nb::object value = nb::steal(PyObject_CallFunctionObjArgs(getter.ptr(), holder.ptr(), nullptr));
      if (!value.is_valid()) PyErr_Clear();  // The slot is empty.
      if (value.is_valid() && test(value)) return true;
    }
    if (!type.has_dict) return false;
    const nb::object fields = nb::steal(PyObject_GenericGetDict(holder.ptr(), nullptr));
    if (!fields.is_valid()) nb::raise_python_error();
    for (const nb::str& name : attributes_) {
      if (PyDict_Contains(fields.ptr(), name.ptr()) == 1) return true;
    }
    return any_entry(fields, test);
  }

  template <typename Test>
  static bool any_item(nb::handle holder, const Class& type, const Test& test) {
    PyObject* const object = holder.ptr();
    if (PyDict_Check(object)) return any_entry(holder, test);
    if (PyList_Check(object)) {
      for (Py_ssize_t i = 0; i < PyList_Size(object); ++i) {
        if (test(PyList_GetItem(object, i))) return true;
      }
    } else if (PyTuple_Check(object)) {
      for (Py_ssize_t i = 0; i < PyTuple_Size(object); ++i) {
        if (test(PyTuple_GetItem(object, i))) return true;
      }
    } else if (type.contents == Contents::builtin) {
      for (const nb::handle item : holder) {
        if (test(item)) return true;
      }
    }
    return false;
  }

  template <typename Test>
  static bool any_entry(nb::handle dict, const Test& test) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &key, &value) != 0;) {
      if (test(value) || (!PyUnicode_CheckExact(key) && test(key))) return true;
    }
    return false;
  }

  void remember(const nb::object& holder, bool is_relevant) {
    answers_[holder.ptr()] = {holder, is_relevant};
  }

  nb::callable describe_;
  std::vector<nb::str> attributes_;
  std::unordered_map<PyObject*, Class> classes_;
  std::unordered_map<PyObject*, Answer> answers_;
  std::vector<Level> levels_;
  std::vector<nb::object> pending_;
  std::uint64_t visits_ = 0;
};

}  // namespace

void bind_sieve(nb::module_& module) {
  nb::enum_<Contents>(module, "Contents")
      .value("NOTHING", Contents::nothing)
      .value("BUILTIN", Contents::builtin)
      .value("RECORD", Contents::record)
      .value("ARRAY", Contents::array)
      .value("RELEVANT", Contents::relevant);
  nb::class_<Sieve>(module, "Sieve")
      .def(nb::init<nb::callable, std::vector<nb::str>>(), "describe"_a, "attributes"_a,
           nb::sig("def __init__(self, describe: collections.abc.Callable[[type], object], "
                   "attributes: collections.abc.Sequence[str]) -> None"))
      .def("items", &Sieve::items, "values"_a, "deep"_a,
           nb::sig("def items(self, values: collections.abc.Iterable[object], deep: bool) -> "
                   "list[tuple[int, object]]"))
      .def("entries", &Sieve::entries, "pairs"_a, "deep"_a,
           nb::sig("def entries(self, pairs: collections.abc.Iterable[tuple[object, object]], deep: bool) -> "
                   "list[tuple[int, object, object]]"))
      .def("passes", &Sieve::passes, "value"_a.none(), "deep"_a)
      .def("has_attributes", &Sieve::has_attributes, "fields"_a, "ignored"_a,
           nb::sig("def has_attributes(self, fields: dict[str, object], ignored: tuple[str, ...]) -> bool"))
      .def("release", &Sieve::release);
}

}  // namespace ferry::python
