"""The application of the test's RayService. It answers both HTTP and gRPC."""

from ray import serve
from ray.serve.generated.serve_pb2 import UserDefinedResponse


@serve.deployment
class Quickstart:
    async def __call__(self, request):
        return "hello"

    async def Method1(self, request):
        return UserDefinedResponse(greeting="hello")


app = Quickstart.bind()
