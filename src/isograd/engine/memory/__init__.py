"""Making a step fit in memory: predicting its peak, planning the budget, and retrying if it still runs out."""
