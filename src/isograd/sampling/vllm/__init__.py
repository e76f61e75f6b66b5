"""Sample from vLLM servers over HTTP. `docs/scaling.md` describes how to use them.

`pool.py` spreads requests over the servers and survives the loss of one. `client.py` talks to a single server, through
`connection.py`, and checks its flags against `limits.py`. `publisher.py` writes the weights that all of them load, and
`launch.py` starts a server for --start-vllm.
"""
