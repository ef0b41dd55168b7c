from ray_notify.campaigns.trials import send_test
from ray_notify.campaigns.uploads import store_upload
from ray_notify.model.campaigns import Trial
from tests.campaigns.support import build_spec
from tests.system import wait_until


async def test_a_test_send_omits_another_users_params_in_a_secret_category(system, tmp_path):
    await system.create_users(2)
    await system.catalog.refresh_templates()
    (file := tmp_path / "codes.csv").write_text("id,text\nc1,715204\n")
    upload = await store_upload(system.backend, system.catalog["otp"], file)
    notice = build_spec(template="otp", audience={"upload": upload.id}, service_notice=True)
    await send_test(system.backend, Trial(campaign=notice, to=["c2"]))
    (message,) = await wait_until(system.simulator.messages)
    assert message.body == "hello"
