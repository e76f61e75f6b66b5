"""The watcher runs inside the audited script, whose environment may have no isograd in it.

This folder is therefore copied there under another name. It may import only torch, and its own modules relatively.

    startup     is run by Python as `sitecustomize`, and waits for the script to import torch
    recorder    hooks forward passes, backward calls, clipping, and the optimiser step at which the script is ended
    ending      writes the files that the audit reads, and ends the process
    passes      finds the tokens, the logits and the last hidden state of one forward pass
    reading     reads each token's weight from the gradient at its logits or its last hidden state
    witnesses   samples the parameters' gradients, to show what happens to them after backward
    variables   looks for a policy loss's advantages among the script's own variables
"""
