"""One request, top to bottom: match, authorise, admit, pick, dispatch, relay, record."""
