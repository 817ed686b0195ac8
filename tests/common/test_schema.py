import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from keyvm.store.records import now
from keyvm.store.tables import metadata


def test_the_migrations_give_todays_tables_and_the_first_start_fills_them(daemon):
    engine = sa.create_engine(f"sqlite:///{daemon.home}/keyvm.db")
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        for table in ("organizations", "projects", "api_keys"):
            assert connection.scalar(sa.select(sa.func.count()).select_from(metadata.tables[table])) == 1
        assert daemon.api_key.rpartition("_")[2] not in str(
            connection.execute(sa.text("SELECT * FROM api_keys")).all()
        )
    engine.dispose()


def test_a_database_from_before_approvals_keeps_its_rows(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/keyvm.db")
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "keyvm.store:migrations")
        command.upgrade(config, "6")
        connection.execute(
            metadata.tables["organizations"].insert(), {"id": "a", "name": "Acme", "created_at": now()}
        )
        command.upgrade(config, "head")
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        assert connection.scalars(sa.text("SELECT name FROM organizations")).all() == ["Acme"]
    engine.dispose()
