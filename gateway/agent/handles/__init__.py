"""Handle calls on the link: both ends, since a replica may be a caller and a callee at once.

The caller's end runs on the loop of Serve's router, so a call makes progress exactly when one of
Serve's would, whatever the user's code is doing. docs/internals.md has the rules.
"""

from typing import Final

# The `kind` in the `Open` frame. The stream's request body is the call's arguments and keywords.
KIND: Final = "handle"

# The kinds of message in the response, which wire/messages.py frames.
VALUE: Final = 16
ERROR: Final = 17
TICKET: Final = 18  # names a value that the caller must fetch through Ray
LARGE_VALUE: Final = 19  # how many attachments it has, in four bytes, and then its outline
