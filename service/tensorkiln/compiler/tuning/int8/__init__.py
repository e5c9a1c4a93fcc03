"""Static quantization to int8, for as many layers as a tolerance allows.

Every scale is fixed at compile time, so no request's answer can depend on another's.
"""
