"""Shows the engine's HTML pages in a notebook."""

import html

_TEXT_LINES = 200


def framed(page: str, text: str) -> str:
    """Returns markup that shows `page` in a frame, which keeps its styles and scripts from the notebook's.

    A viewer that does not trust the notebook removes the frame, so `text` follows, folded away.
    """
    # The page's JSON is full of double quotes, which within single ones need no escaping.
    source = html.escape(page, quote=False).replace("'", "&#39;")
    lines = text.split("\n")
    if (hidden := len(lines) - _TEXT_LINES) > 1:
        lines[_TEXT_LINES - 1 : -1] = [f"... and {hidden:,} more lines, which print() shows"]
    content = html.escape("\n".join(lines))
    return (
        '<iframe title="Tensors by device" sandbox="allow-scripts" allow="clipboard-write *" '
        f"style=\"width: 100%; height: 720px; border: 0; resize: vertical\" srcdoc='{source}'></iframe>"
        f'<details><summary>As text</summary><pre style="white-space: pre; overflow-x: auto">{content}</pre>'
        "</details>"
    )
