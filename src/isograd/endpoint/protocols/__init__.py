"""The OpenAI and Anthropic protocols: reading their requests and writing their responses."""
