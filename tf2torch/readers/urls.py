"""Keep a URL's secrets, which are its password and its query, out of messages and records."""

import re

# A password may hold a slash. A port that is followed by a path is no password.
_LOGIN = re.compile(r"(:/{1,2})(?:[^\s/@:]*:(?!\d+/)[^\s@]*|[^\s/@]*)@(?:[^\s/@]*@)*")
_QUERY = re.compile(r"""(:/[^\s?]*)\?[^\s'"]*?(?=[.,:)]*(?:[\s'"]|$))""")


def without_secrets(text: str, url: str) -> str:
    """Libraries quote `url` in pieces, and also the URLs to which it redirects."""
    if query := url.partition("?")[2]:
        text = text.replace(f"?{query}", "")
    return _QUERY.sub(r"\1", _LOGIN.sub(r"\1", text))
