"""HTTP/2 on the HTTP port. libnghttp2, through ngh2, does the framing, HPACK and validation."""
