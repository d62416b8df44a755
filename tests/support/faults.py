"""Makes a worker touch memory that is not its own, with tests/preload/wild_page.c."""

from tests.support.daemon import BUILD

# As in tests/preload/wild_page.c.
POISON = [201, 13, 202, 17, 203]


def wild_pages(trigger):
    """The environment for wild_page.c. The sanitizers have to let the access end the process."""
    return {
        "LD_PRELOAD": str(BUILD / "tests/preload/wild_page.so"),
        "WILD_PAGE_FILE": str(trigger),
        "ASAN_OPTIONS": "verify_asan_link_order=0:handle_segv=0:replace_intrin=0",
        "TSAN_OPTIONS": "handle_segv=0",
    }
