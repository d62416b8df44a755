/* Kills the process, or fills the disk, at the first write of a change, then at the second, and so
 * on. The calls that write are replaced here, for SQLite as well as for the store. */
#include "tests/unit/unit.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "adapters/catalog/upkeep.h"
#include "base/files/file.h"
#include "tests/unit/catalog/rig.h"

static _Thread_local int writes_left; /* 0 for no fault */
static bool fault_kills;

static bool may_write(void)
{
    if (!writes_left || --writes_left)
        return true;
    if (fault_kills)
        raise(SIGKILL);
    errno = ENOSPC;
    return false;
}

ssize_t write(int fd, const void *bytes, size_t size_bytes)
{
    return may_write() ? syscall(SYS_write, fd, bytes, size_bytes) : -1;
}

ssize_t pwrite64(int fd, const void *bytes, size_t size_bytes, off64_t offset)
{
    return may_write() ? syscall(SYS_pwrite64, fd, bytes, size_bytes, offset) : -1;
}

int rename(const char *from, const char *to)
{
    return may_write() ? renameat(AT_FDCWD, from, AT_FDCWD, to) : -1;
}

/* A killed process loses nothing that it wrote, so these two need not wait for the disk. */
int fsync(int fd)
{
    (void)fd;
    return may_write() ? 0 : -1;
}

int fdatasync(int fd)
{
    (void)fd;
    return !fault_kills || may_write() ? 0 : -1;
}

/* ---- Changes, each made to a catalog in which sql@2 is live */

static bool add(struct rig *rig)
{
    return rig_import(rig, (struct import_request){.name = "sql", .source = rig_adapter(rig, 3)},
                      NULL);
}

static bool promote(struct rig *rig)
{
    return catalog_promote(rig->catalog, "sql", 1, 1, GUARD_AS_IS, ANY_VERSION, &rig->err);
}

static bool remove_and_collect(struct rig *rig)
{
    if (!catalog_remove(rig->catalog, "sql", 0, ANY_VERSION, &rig->err))
        return false;
    json_decref(upkeep_gc(rig->catalog, &rig->err));
    return true;
}

static void start_afresh(struct rig *rig)
{
    rig_close(rig);
    assert_ok(rig, folder_remove(rig->state, &rig->err));
    /* Without a history there is no other thread, so the process may fork. */
    assert_ok(rig, store_open(rig->state, &rig->store, &rig->err));
    assert_ok(rig,
              catalog_open(rig->store, &rig->base, rig->limits, NULL, &rig->catalog, &rig->err));
    rig_add(rig, "sql", 1);
    rig_add(rig, "sql", 2);
    rig_adapter(rig, 3);
}

/* Returns whether the change was acknowledged. */
static bool change_in_child(struct rig *rig, bool (*change)(struct rig *), int fatal_write)
{
    rig_close(rig);
    pid_t child = fork();
    if (child == 0) {
        bool open =
            store_open(rig->state, &rig->store, &rig->err) &&
            catalog_open(rig->store, &rig->base, rig->limits, NULL, &rig->catalog, &rig->err);
        fault_kills = true;
        writes_left = fatal_write;
        _exit(open && change(rig) ? 0 : 1);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    return status == 0;
}

static void kill_at_every_write(struct rig *rig, bool (*change)(struct rig *), const char *after)
{
    int kills = 0;
    for (bool acknowledged = false; !acknowledged; kills += !acknowledged) {
        start_afresh(rig);
        acknowledged = change_in_child(rig, change, kills + 1);
        rig_open(rig);
        const char *label = rig_label(rig, "sql");
        if (acknowledged || strcmp(label, "sql@2") != 0)
            assert_string_equal(label, after);
        assert_true(rig_is_clean(rig));
        assert_int_equal(rig_file_count(rig, STORE_STAGING), 0);
    }
    assert_true(kills >= 3); /* SQLite's own writes were reached. */
}

static void test_a_killed_import_leaves_the_old_state_or_the_new(void **state)
{
    kill_at_every_write(*state, add, "sql@3");
}

static void test_a_killed_promotion_leaves_the_old_state_or_the_new(void **state)
{
    kill_at_every_write(*state, promote, "sql@1");
}

static void test_a_killed_removal_leaves_the_old_state_or_the_new(void **state)
{
    kill_at_every_write(*state, remove_and_collect, "");
}

static void test_an_import_onto_a_full_disk_says_so_and_can_be_repeated(void **state)
{
    struct rig *rig = *state;
    start_afresh(rig);
    int failures = 0;
    for (;; failures++) {
        writes_left = failures + 1;
        bool added = add(rig);
        writes_left = 0;
        if (added)
            break;
        assert_int_equal(rig->err.code, ERR_DISK_FULL);
        assert_string_equal(rig_label(rig, "sql"), "sql@2");
        assert_int_equal(rig_file_count(rig, STORE_STAGING), 0);
    }
    assert_true(failures >= 10);
    rig_reopen(rig);
    assert_string_equal(rig_label(rig, "sql"), "sql@3");
    assert_true(rig_is_clean(rig));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        rig_test(test_a_killed_import_leaves_the_old_state_or_the_new),
        rig_test(test_a_killed_promotion_leaves_the_old_state_or_the_new),
        rig_test(test_a_killed_removal_leaves_the_old_state_or_the_new),
        rig_test(test_an_import_onto_a_full_disk_says_so_and_can_be_repeated),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
