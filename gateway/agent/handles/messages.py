"""What travels in a handle call's stream. The request is one value: arguments and keywords."""

from typing import Final

KIND: Final = "handle"

# The response's messages
VALUE: Final = 16
ERROR: Final = 17
OFFER: Final = 18  # a token, with which the caller claims the value through Ray
