import json

from ray_notify.privacy.erasure import erase_user
from ray_notify.privacy.export import export_user
from ray_notify.users import topics
from ray_notify.users.preferences import ConsentChoice, get_preferences, record_choice, set_preference
from ray_notify.users.repository import add_device, find_user, put_user

CONTACT_FIELDS = {"email": "ann@example.com", "phone": "+14155550123"}


async def insert_notification(db, user_key, params, *, address=None, secret=False):
    slice_id = await db.fetchval("SELECT next_id_block()")
    await db.execute(
        "SELECT add_slices(ARRAY[($1, now(), NULL, 0, 0, true, $2, false, false, 'hello', 'otp', '{sms}',"
        " ARRAY[0, $3::bigint])::new_slice])",
        *(slice_id, secret, user_key),
    )
    await db.execute(
        "INSERT INTO notifications (id, user_key, address, params) VALUES ($1, $2, $3, $4)",
        *(slice_id + 1, user_key, address, params),
    )
    return slice_id + 1


async def insert_anonymous_user(backend, email):
    fingerprint = backend.signer.hash_address(email)
    return await backend.general_pool.fetchrow(
        "WITH u AS (INSERT INTO users (alias) VALUES ($1) RETURNING key)"
        " INSERT INTO addresses (user_key, channel, fingerprint, value) SELECT key, 1, $1, $2 FROM u"
        " RETURNING user_key, key",
        *(fingerprint, email),
    )


async def populate_database(backend):
    db = backend.general_pool
    await put_user(backend, "ann", CONTACT_FIELDS | {"attributes": {"name": "ann"}})
    await put_user(backend, "bob", {"email": "bob@example.com"})
    await add_device(backend, "ann", "android", "anns-token")
    await topics.subscribe_users(backend, "news", ["ann", "bob"])
    await topics.unsubscribe_users(backend, "sport", ["ann"])
    user_key = (await find_user(db, "ann"))["key"]
    notification_id = await insert_notification(db, user_key, {"order": "ann-1"})
    await db.execute(
        "INSERT INTO digest_events (notification, params) VALUES ($1, $2)",
        notification_id,
        {"likes": "ann-2"},
    )
    await insert_notification(db, user_key, {"code": "ann-secret"}, secret=True)
    anonymous_ann = await insert_anonymous_user(backend, CONTACT_FIELDS["email"])
    await insert_notification(db, anonymous_ann["user_key"], {"bare": "ann-3"}, address=anonymous_ann["key"])
    exclusive_address = await insert_anonymous_user(backend, "ann-new@example.com")
    await insert_notification(db, user_key, {}, address=exclusive_address["key"])
    friend = await insert_anonymous_user(backend, "friend@example.com")
    await insert_notification(db, user_key, {}, address=friend["key"])
    await insert_notification(db, friend["user_key"], {"kept": True}, address=friend["key"])
    await db.execute(
        "INSERT INTO dead_letters (source, origin, cause, size, user_id, payload)"
        " VALUES ('outbox', 'billing', 'invalid', 1, 'ann', $1)",
        {"code": "ann-secret"},
    )
    choice = ConsentChoice("email", "social", False, "page", notification_id)
    await record_choice(
        db, backend.settings, choice, [user_key], backend.signer.hash_address(CONTACT_FIELDS["email"])
    )
    await set_preference(backend, "ann", "sms", "marketing", True, "api")
    return user_key


async def test_an_export_has_everything_but_secrets(backend):
    await populate_database(backend)
    export = await export_user(backend, "ann")
    params = [notification["params"] for notification in export["notifications"]]
    assert params == [{"order": "ann-1"}, None, {"bare": "ann-3"}, {}, {}]
    assert export["notifications"][0]["digest"] == {"digest_count": 1, "digest_items": [{"likes": "ann-2"}]}
    assert (export["topics"], export["topics_left"]) == (["news"], ["sport"])
    assert (len(export["consent_history"]), len(export["dead_letters"])) == (2, 1)
    assert "ann-secret" not in json.dumps(export)


async def test_erasure_leaves_only_hashed_opt_outs(backend):
    user_key = await populate_database(backend)
    assert (await erase_user(backend, "ann")).users == ["ann"]
    assert (await erase_user(backend, "ann")).users == []

    db = backend.general_pool
    for (table,) in await db.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
        assert not await db.fetch(f"SELECT FROM {table} t WHERE t::text ~ '\\mann|4155550123'"), table
    for table in ("addresses", "subscriptions", "unsubscriptions", "notifications", "consent_events"):
        assert not await db.fetch(f"SELECT FROM {table} WHERE user_key = $1", user_key), table
    assert await db.fetchval("SELECT count(notification) FROM consent_events") == 0
    assert [row[0] for row in await db.fetch("SELECT params FROM notifications")] == [{"kept": True}]
    assert await topics.list_user_topics(backend, "bob") == ["news"]

    await put_user(backend, "returning", CONTACT_FIELDS)
    allowed = (await get_preferences(backend, "returning"))["allowed"]
    assert (allowed["email"]["social"], allowed["email"]["marketing"]) == (False, True)
    assert allowed["sms"]["marketing"] is False
