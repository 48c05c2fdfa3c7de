"""Calls to model servers, for the OpenAI API."""
