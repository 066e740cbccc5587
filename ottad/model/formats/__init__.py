"""One module for each kind of model. All give a network with as much of timm's interface as ottad uses."""
