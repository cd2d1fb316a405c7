"""The methods, each one file or folder here and one line in the registry.

A method's module has a `METHOD` that describes it. The command line imports every method to build its help, so a
method imports torch only inside the functions that run after the model has been found.
"""
