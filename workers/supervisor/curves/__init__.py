"""From what a task prints and reports to the points of its curves.

A point belongs to a *series*, such as the training loss or the validation loss of an averaged
model. Several *ranks* may each give it. A *segment* is one run of training, such as a fold.
"""
