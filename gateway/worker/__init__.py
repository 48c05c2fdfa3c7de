"""The process that carries traffic. It never imports Ray."""
