/* delta_net.cu - a Gated DeltaNet layer: which sequences go in chunks, and the kernels in turn. */
#include "kernels/cuda/delta_net/delta_net.cuh"

static uint32_t count_chunks(const step_spans &spans)
{
    uint32_t chunks = 0;
    for (uint32_t i = 0; i < spans.count; i++)
        chunks += divide_up(spans.items[i].rows, DELTA_CHUNK_ROWS);
    return chunks;
}

static void list_chunks(const step_spans &spans, const delta_lists &lists, delta_counts &counts)
{
    const step_span &first = spans.items[0];
    lists.chunked[counts.chunked] = {spans, counts.chunks, count_chunks(spans)};
    for (const step_span *span = spans.items; span < spans.items + spans.count; span++)
        for (uint32_t done = 0; done < span->rows; done += DELTA_CHUNK_ROWS)
            lists.chunks[counts.chunks++] = {
                span->first_row + done, std::min<uint32_t>(span->rows - done, DELTA_CHUNK_ROWS),
                span->first_row + done - first.first_row, first.from, counts.chunked};
    counts.chunked++;
}

/* The longest sequences get the room for chunks first. */
delta_counts list_delta_sequences(const struct device *device, const step *step)
{
    const delta_lists &lists = device->staged.delta;
    uint32_t room = most_delta_chunks(&device->config);
    delta_counts counts = {};
    if (room == 0)
        return counts;

    std::vector<uint32_t> long_ones;
    for (uint32_t i = 0; i < step->counts->sequences; i++) {
        if (step->sequences[i].rows > MOST_DECODED_ROWS)
            long_ones.push_back(i);
        else
            lists.recurrent[counts.recurrent++] = step->spans[i];
    }
    std::stable_sort(long_ones.begin(), long_ones.end(), [&](uint32_t a, uint32_t b) {
        return step->sequences[a].rows > step->sequences[b].rows;
    });
    for (uint32_t i : long_ones) {
        if (counts.chunks + count_chunks(step->spans[i]) <= room)
            list_chunks(step->spans[i], lists, counts);
        else
            lists.recurrent[counts.recurrent++] = step->spans[i];
    }
    return counts;
}

void kernel_delta_net(struct device *device, const delta_net *net)
{
    const struct pass &pass = device->pass;
    const cache_layer &cached = pass.config().cache.layers[net->layer];
    device->pass.attended_width = net->z.weight.rows;
    delta_projections projected = project_delta_inputs(pass, *net);
    delta_arguments work = {pass.batch,
                            net->params,
                            {cached.state[STATE_MATRICES], cached.state[STATE_CONVOLUTION]},
                            pass.space.metadata.delta,
                            pass.space.delta,
                            projected.qkv,
                            projected.z,
                            net->conv,
                            net->norm,
                            pass.config().norm_epsilon,
                            pass.space.attended};
    /* The scan leaves memory and half the card idle, so the other sequences run beside it. */
    if (pass.sizes.delta.chunks > 0) {
        prepare_chunks(pass, work);
        scan_chunks(pass, work);
    }
    if (pass.sizes.delta.recurrent > 0)
        recur_by_row(pass, work);
    if (pass.sizes.delta.chunks > 0)
        finish_chunks(pass, work);
}
