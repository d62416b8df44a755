/* How owners share a set of threads. */
#include "tests/unit/unit.h"

#include <semaphore.h>
#include <stdatomic.h>

#include "base/os/jobs.h"

#define THREADS 4
#define BACKLOG 20

struct gate {
    sem_t entered, opened;
    atomic_int begun;
};

static void wait_at_gate(void *context)
{
    struct gate *gate = context;
    gate->begun++;
    sem_post(&gate->entered);
    sem_wait(&gate->opened);
}

static void add_backlog(struct jobs *jobs, const char *owner, struct gate *gate, int beginning)
{
    *gate = (struct gate){0};
    sem_init(&gate->entered, 0, 0);
    sem_init(&gate->opened, 0, 0);
    for (int i = 0; i < BACKLOG; i++)
        jobs_add_for(jobs, owner, wait_at_gate, gate);
    for (int i = 0; i < beginning; i++)
        sem_wait(&gate->entered);
}

static void open_gate(struct gate *gate)
{
    for (int i = 0; i < BACKLOG; i++)
        sem_post(&gate->opened);
}

static void test_an_owner_leaves_half_of_the_threads_to_others(void **state)
{
    (void)state;
    struct jobs *jobs = jobs_start("test", THREADS);
    struct gate first, second, third;
    add_backlog(jobs, "first", &first, THREADS / 2);
    add_backlog(jobs, "second", &second, 1);
    add_backlog(jobs, "third", &third, 1);
    assert_true(first.begun == THREADS / 2 && second.begun == 1 && third.begun == 1);
    open_gate(&first);
    open_gate(&second);
    open_gate(&third);
    jobs_stop(jobs);
    assert_true(first.begun == BACKLOG && second.begun == BACKLOG && third.begun == BACKLOG);
}

static void test_a_free_thread_goes_to_the_owner_with_the_fewest(void **state)
{
    (void)state;
    struct jobs *jobs = jobs_start("test", THREADS);
    struct gate nobodys, late;
    add_backlog(jobs, "", &nobodys, THREADS);
    add_backlog(jobs, "late", &late, 0);
    sem_post(&nobodys.opened);
    sem_wait(&late.entered);
    assert_int_equal(nobodys.begun, THREADS);
    open_gate(&nobodys);
    open_gate(&late);
    jobs_stop(jobs);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_an_owner_leaves_half_of_the_threads_to_others),
        cmocka_unit_test(test_a_free_thread_goes_to_the_owner_with_the_fewest),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
