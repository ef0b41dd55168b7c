"""Deploys an empty handler at /empty with the API's Serve options, as the baseline for single POSTs."""

from fastapi import FastAPI, Response
from ray import serve

from ray_notify.cluster.actor_registry import connect_to_cluster
from ray_notify.cluster.serve import build_api_deployment
from ray_notify.model.settings import ApiSettings


def build_app():
    app = FastAPI()

    @app.post("/x")
    async def handle_request() -> Response:
        return Response(b"{}", 202, media_type="application/json")

    return app


if __name__ == "__main__":
    connect_to_cluster()
    serve.run(build_api_deployment(ApiSettings()).bind(build_app), name="empty", route_prefix="/empty")
