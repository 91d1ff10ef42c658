"""Answers with its input, so that the server converts between a region's BYTES and JSON."""

import triton_python_backend_utils as backend


class TritonPythonModel:
    def execute(self, requests):
        return [backend.InferenceResponse(request.inputs()) for request in requests]
