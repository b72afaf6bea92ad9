"""Lists what a public C++ header declares, one line per name, so that the surface test can pin it.

It understands only the clang-formatted subset of C++ that include/tensorferry uses.
"""

import re

_TOKEN = re.compile(
    r""" "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])' | //.* | /\*.*?\*/ | ^\#.* | \s+ | \w+ | . """, re.X | re.M
)
_SCOPE = re.compile(r"(?:template <.*?> )?(namespace|class|struct|enum class) ([\w:]+)")
_ACCESS = re.compile(r"\b(public|protected|private): ")


def _tokens(source):
    for token in _TOKEN.findall(source):
        if not token.startswith(("//", "/*", "#")):
            yield " " if token.isspace() else token


def _until(closing, tokens):
    """Returns the text up to the bracket that closes the one just read, with that bracket."""
    text = ""
    for token in tokens:
        text += token + (_until({"(": ")", "{": "}"}[token], tokens) if token in "({" else "")
        if token == closing:
            break
    return text


def _tidy(text):
    return re.sub(r" +", " ", text.replace("[[nodiscard]]", "")).replace("( ", "(").strip()


def _members(tokens, scope, visible):
    """Fields and enumerators are numbered, since initialisers and stored values depend on their order."""
    text, fields, is_function = "", 0, False
    for token in tokens:
        if token == "}":
            return
        if token not in "{;":
            if token == "(":
                head = re.sub(r"operator[<=>!]+|typename =", "", text)
                is_function |= "=" not in head and head.count("<") == head.count(">")
            text += token + (_until(")", tokens) if token == "(" else "")
            continue
        for access in _ACCESS.findall(text):
            visible = access != "private"
        text = _tidy(_ACCESS.sub("", text))
        opened = _SCOPE.match(text) if token == "{" else None
        if opened:
            lines = list(_scope(opened[1], f"{scope}{opened[2]}::", tokens))
            if visible and "detail" not in opened[2]:
                yield from lines if opened[1] == "namespace" else [f"{scope} {text}", *lines]
        elif token == "{" and not is_function:
            text += "{" + _until("}", tokens)
            continue
        else:
            if token == "{":
                _until("}", tokens)
            is_field = (
                text
                and not is_function
                and not text.startswith(("using", "static", "class", "struct", "template"))
            )
            if visible and text and not text.startswith("friend class"):
                yield f"{scope} " + (f"field {fields}: " if is_field else "") + re.sub(r"\) : .*", ")", text)
            fields += bool(is_field)
        text, is_function = "", False


def _scope(kind, scope, tokens):
    if kind != "enum class":
        return _members(tokens, scope, visible=kind != "class")
    return (f"{scope} value {i}: {name}" for i, name in enumerate(re.findall(r"\w+", _until("}", tokens))))


def declarations(source):
    return list(_members(_tokens(source), "", visible=True))
