"""TensorFlow: networks built from specs, losses and optimiser steps. No other folder imports it."""
