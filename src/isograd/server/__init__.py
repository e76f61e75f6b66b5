"""This package is `isograd serve`. A request goes from `routes` to `service`, waits in `jobs` and runs in `backend`."""
