"""An ASGI app that rejects each path divisible by 3, and responds with the path and the request body's size."""


async def app(scope, receive, send):
    if scope["type"] != "http":
        return
    size, has_more_body = 0, True
    while has_more_body:
        event = await receive()
        size, has_more_body = size + len(event.get("body", b"")), event.get("more_body")
    is_rejected = int(scope["path"][1:]) % 3 == 0
    await send({"type": "http.response.start", "status": 410 if is_rejected else 200, "headers": []})
    await send({"type": "http.response.body", "body": f"{scope['path']} {size}".encode()})
