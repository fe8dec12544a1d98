"""A DICOM node that receives a series, denoises it and forwards the result."""
