"""Moves what is noted of a credential's use into a table of its own.

The two old columns stay, unread: a node that still runs on revision 0002 selects them to store a refresh.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "credential_uses",
        sa.Column("vault_id", sa.Text(), nullable=False),
        sa.Column("credential_id", sa.Text(), nullable=False),
        sa.Column("last_used_at", sa.Double(), nullable=False),
        sa.Column("resolved_revision", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(
            ["vault_id"], ["vaults.id"], name="credential_uses_vault_id_fkey", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("vault_id", "credential_id", name="credential_uses_pkey"),
        sqlite_with_rowid=False,
    )
    op.execute(
        "INSERT INTO credential_uses SELECT vault_id, id, last_used_at, coalesce(resolved_revision, 0) "
        "FROM credentials WHERE last_used_at IS NOT NULL"
    )
