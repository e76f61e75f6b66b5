"""Run the layers of a mixture-of-experts model: their experts on one rank or several, and their routes as recorded."""
