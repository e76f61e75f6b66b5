"""Run the layers of a mixture-of-experts model: their experts in the compute dtype, and their routes as recorded."""
