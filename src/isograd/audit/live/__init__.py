"""The live audit reads the first optimiser step of an unedited script. See docs/audit.md.

    verdict         holds `audit_live()`, runs all checks in order, and makes those that need no averaging scheme
    launch          runs the command with `watcher` inside each of its Python processes, and then ends them all
    step            joins the ranks' records into one `RecordedStep`, with the weight of each sequence
    after_backward  finds how much of each backward call's gradient reached the optimiser
    aggregation     matches the weights against `audit.schemes`, and says what this batch and precision cannot show

Only `watcher` imports torch, and it runs inside the script, so the script has the machine to itself.
"""
