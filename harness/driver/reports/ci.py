"""GitHub's step summary."""

import os

LIMIT = 1 << 20


def add_step_summary(text: str) -> None:
    """GitHub drops a summary that passes 1 MiB without a word, so what does not fit is cut at a
    line.
    """
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "ab") as file:
            data = text.encode("utf-8", "replace") + b"\n"
            notice = b"\n\n_Cut short to fit GitHub's limit._\n"
            room = LIMIT - file.tell()
            if len(data) > room:
                data = (
                    data[: room - len(notice)].rpartition(b"\n")[0] + notice
                    if room > len(notice)
                    else b""
                )
            file.write(data)
