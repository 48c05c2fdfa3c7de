"""HTTP/1.1 and WebSockets: one implementation, whichever engine moves the bytes."""
