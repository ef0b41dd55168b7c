from fastapi import FastAPI, Request

from ray_notify.api.problems import install_error_handling


async def test_a_client_disconnect_is_not_a_server_error():
    app, sent_messages = FastAPI(), []
    install_error_handling(app)

    @app.post("/")
    async def read_body(request: Request):
        await request.body()

    async def receive_disconnect():
        return {"type": "http.disconnect"}

    async def record_message(message):
        sent_messages.append(message)

    await app(
        {"type": "http", "method": "POST", "path": "/", "headers": [], "query_string": b""},
        receive_disconnect,
        record_message,
    )
    assert sent_messages[0]["status"] == 400
