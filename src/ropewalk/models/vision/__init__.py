"""Vision encoders, each with its image preprocessing.

The registry imports these modules for every model, so they import Pillow only when an encoder is built.
"""
