"""Show runs in a browser. Start at `main.py`.

`watched.py` answers the page's questions about one run, with the help of `index.py`. `server.py` passes them on, and
`report.py` answers a few in advance, for a file. The page itself is in `page/`, and has no build step.
"""
