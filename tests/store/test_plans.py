import pytest

from ray_notify.store.queries import Queries

KEY_LOOKUP_QUERIES = {
    "queue": "lease_due_rows delete_rows_if_owned delete_rows_if_unowned transfer_rows_if_owned "
    "advance_rows_if_owned list_owned_rows",
    "gateway": "mark_sending_if_owned",
}
CREATE_EXPLAIN_FUNCTION = """CREATE FUNCTION pg_temp.explain_query(query text) RETURNS SETOF json LANGUAGE plpgsql
          AS $$ BEGIN RETURN QUERY EXECUTE 'EXPLAIN (GENERIC_PLAN, FORMAT JSON) ' || query; END $$"""
LIST_FULL_SCANS = """SELECT jsonb_path_query_array(plan::jsonb, $$strict $.** ? (
                     @."Relation Name" == "queue" && @."Node Type" like_regex "Scan"
                     && !exists(@.keyvalue() ? (@.key == "Index Cond")))$$)
                 FROM pg_temp.explain_query($1) plan"""


@pytest.mark.parametrize("row_count", [1, 10])
async def test_a_queue_that_looks_empty_is_still_searched_by_key(idle_system, row_count):
    """Statistics do not count the dead rows that an old snapshot keeps, and a full scan would read them all."""
    async with idle_system.backend.send_pool.acquire() as db:
        await db.execute(
            """INSERT INTO queue (slice, due_at, holder, lane, size, template, category, positions)
               SELECT n, now(), 1, 0, 1, '', '', '{0}' FROM generate_series(1, $1) n""",
            row_count,
        )
        await db.execute(f"ANALYZE queue; {CREATE_EXPLAIN_FUNCTION}")
        queries = {
            name: getattr(Queries(file), name)
            for file in KEY_LOOKUP_QUERIES
            for name in KEY_LOOKUP_QUERIES[file].split()
        }
        scans = {name: await db.fetchval(LIST_FULL_SCANS, query) for name, query in queries.items()}
        assert not any(scans.values()), scans
