"""This package reads the requests and writes the responses of the OpenAI and Anthropic protocols."""
