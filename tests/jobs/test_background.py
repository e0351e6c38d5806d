"""The jobs inside `serve`."""

import pytest

from tests.fakes.provider import Hold
from tests.harness.programs import wait_until
from vault.api.vaults import CreateVault
from vault.api.webhooks import CreateWebhook
from vault.credentials.vaults import create_vault
from vault.db.tables.events import webhook_deliveries
from vault.events.webhooks import create_webhook
from vault.jobs.background import run_in_background


def test_the_jobs_outlast_a_database_outage(private_postgres, make_vault, receiver):
    vault = make_vault(private_postgres.create_database(), env={"MCP_VAULT_BACKGROUND_JOBS": "true"}).start()
    vault.post("/v1/webhooks", url=receiver.url)
    private_postgres.stop(crash=True)
    wait_until(lambda: "background_job_failed" in vault.log)
    private_postgres.start()
    wait_until(lambda: vault.api.post("/v1/vaults", json={"display_name": "Alice"}).is_success)
    assert wait_until(lambda: receiver.events)[0]["data"]["type"] == "vault.created"


@pytest.mark.anyio
async def test_stopping_waits_for_nobody_and_loses_nothing(site, provider, receiver, clock):
    credential = await site.add(provider.mint_auth())
    await site.call(create_webhook, CreateWebhook.model_validate({"url": receiver.url}))
    await site.call(create_vault, CreateVault(display_name="Bob"))
    exchange, receiver.hold = provider.hold_token_reply(), Hold()
    clock.jump(hours=1)
    async with run_in_background(site.service):
        await site.until(lambda: exchange.reached.is_set() and receiver.hold.reached.is_set())
    exchange.release()
    await site.service.tasks.drain()
    assert (await site.row(credential))["revision"] == 2
    [delivery] = await site.service.db.scan(webhook_deliveries.select())
    assert (delivery["last_error"], bool(delivery["next_attempt_at"])) == (None, True)


def test_a_server_that_cannot_look_for_due_tokens_does_not_say_that_it_has_rotated(make_vault):
    def marks():
        return vault.sql("SELECT id FROM markers WHERE id = 'rotated'")

    vault = make_vault(env={"MCP_VAULT_BACKGROUND_JOBS": "true"})
    vault.run("init")
    vault.sql("ALTER TABLE credentials RENAME COLUMN keep_alive_at TO missing")
    vault.start()
    wait_until(lambda: "background_job_failed" in vault.log)
    vault.create_vault()
    assert not marks()
    vault.sql("ALTER TABLE credentials RENAME COLUMN missing TO keep_alive_at")
    assert wait_until(marks)
