"""Which replica gets a request, and when. Pure logic: no I/O, and no other subpackage."""
