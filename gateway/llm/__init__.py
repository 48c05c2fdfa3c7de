"""The model APIs, as filters.

`routes` and `root` say which requests they take. `inference` admits one, `call` tries its models
in turn, and `answer` writes the response. `responses` and `messages` translate, with no I/O.
"""
