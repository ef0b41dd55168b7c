from ray_notify.campaigns.launch import launch_campaign
from ray_notify.campaigns.status import get_campaign_status
from ray_notify.model.campaigns import CampaignSpec
from tests.system import wait_until


def build_spec(name="spring", template="marketing", audience="all", **fields):
    return CampaignSpec(name=name, template=template, audience=audience, **fields)


async def wait_for_status(system, predicate, name="spring"):
    """Return the first status for which `predicate` is true."""

    async def get_matching_status():
        status = await get_campaign_status(system.backend, name)
        return predicate(status) and status

    return await wait_until(get_matching_status)


async def wait_until_ended(system, name="spring"):
    return await wait_for_status(system, lambda status: status.ended, name)


async def run_campaign(system, name="spring", **fields):
    await launch_campaign(system.backend, build_spec(name, **fields))
    return await wait_until_ended(system, name)


async def list_members(system, name="spring", condition="true"):
    query = f"""SELECT u.id FROM slices s JOIN campaigns c ON c.key = s.campaign, unnest(s.user_keys) k
                JOIN users u ON u.key = k WHERE c.name = $1 AND {condition} ORDER BY u.id"""
    return [user for (user,) in await system.backend.general_pool.fetch(query, name)]
