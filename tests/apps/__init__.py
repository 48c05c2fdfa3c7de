"""The Serve applications that the tests deploy."""
