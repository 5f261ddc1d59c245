/* Runs a transfer. */
#include "frontend/mpi/transfer.h"

/* Apart from that of libucp's messages. */

int sequence_abandon(const struct sequence *sequence, int code) {
    char text[2 * MPI_MAX_ERROR_STRING] = "";
    int length;
    PMPI_Error_string(code, text, &length);
    lock();
    weft_team_fail(sequence->team, text);
    unlock();
    return code;
}

/* ---- Staging ---- */

static int stage(struct buffer *buffer, bool needed, bool outlasts_call) {
    int code = needed || !buffer_is_contiguous(buffer) ? buffer_stage(buffer) : MPI_SUCCESS;
    return code || !outlasts_call ? code : buffer_hold_types(buffer);
}

int transfer_stage(struct transfer *transfer, bool always) {
    /* Weft reads pairs in the program's layout, but would write over their padding. */
    bool pairs = transfer->out.padded;
    int code = pairs ? MPI_SUCCESS : stage(&transfer->in, always, transfer->outlasts_call);
    return code ? code : stage(&transfer->out, always || pairs, transfer->outlasts_call);
}

/* ---- Messages, with the lock held ---- */

static weft_buffer block_of(const struct transfer *transfer, const struct buffer *buffer,
                            int index) {
    if (transfer->partial)
        return (weft_buffer){.base = buffer == &transfer->in ? transfer->partial : buffer->data,
                             .length = transfer->partial_size};
    if (!buffer->lengths)
        return (weft_buffer){.base = buffer->data, .length = block_bytes(&buffer->only)};
    return (weft_buffer){.base = displaced(buffer->data, buffer->offsets[index]),
                         .length = buffer->lengths[index]};
}

static void post_message(struct transfer *transfer, int index) {
    struct message *message = &transfer->exchange.messages[index];
    weft_peer *peer = weft_team_peer(transfer->sequence->team, message->peer);
    uint64_t tag = transfer->exchange.tag + message->tag;
    message->op.callback = NULL;
    message->op.timeout_ns = 0;
    if (index >= transfer->exchange.receives) {
        weft_buffer block = block_of(transfer, &transfer->in, message->block);
        (void)!weft_send_with(
            peer, WEFT_ARGS(weft_send_args, .buffer = block, .tag = tag, .space = MESSAGE_SPACE),
            &message->op);
    } else {
        /* A peer that could not be opened must not mean any source, so it gets no worker. */
        weft_buffer block = block_of(transfer, &transfer->out, message->block);
        (void)!weft_recv_with(peer ? progress.worker.weft : NULL,
                              WEFT_ARGS(weft_recv_args, .buffer = block, .source = peer, .tag = tag,
                                        .space = MESSAGE_SPACE),
                              &message->op);
    }
}

static void post_messages(struct transfer *transfer) {
    for (int index = 0; transfer->exchange.messages && index < transfer->exchange.count; index++)
        post_message(transfer, index);
}

/* The end of the collective in an exclusive scan. */
static void shift_result(weft_op *scan) {
    struct transfer *transfer = scan->user;
    if (scan->status == WEFT_OK)
        post_messages(transfer);
    else
        transfer->exchange.count = transfer->exchange.receives = 0;
    transfer->posted = true;
}

/* ---- Starting ---- */

static weft_status post_collective(struct transfer *transfer, bool awaited) {
    weft_collective_args *args = &transfer->args;
    args->in = transfer->in.data;
    args->out = transfer->partial ? transfer->partial : transfer->out.data;
    args->flags = awaited ? args->flags | WEFT_AWAITED : args->flags;
    if (transfer->in.lengths)
        args->in_blocks = (weft_blocks){transfer->in.lengths, transfer->in.offsets};
    if (transfer->out.lengths)
        args->out_blocks = (weft_blocks){transfer->out.lengths, transfer->out.offsets};
    transfer->op.callback = transfer->partial ? shift_result : NULL;
    transfer->op.user = transfer;
    return weft_collective_with(transfer->sequence->team, args, &transfer->op);
}

static weft_status post(struct transfer *transfer, bool awaited) {
    struct sequence *sequence = transfer->sequence;
    weft_status status = WEFT_OK;
    transfer->exchange.ended = 0;
    atomic_store_explicit(&transfer->posted, !transfer->partial, memory_order_relaxed);
    lock();
    if (transfer->exchange.messages)
        transfer->exchange.tag = weft_team_identity(sequence->team) + 2 * sequence->exchanges;
    if (transfer->args.kind)
        status = post_collective(transfer, awaited);
    else
        post_messages(transfer);
    if (status != WEFT_ERR_INVALID) {
        sequence->exchanges += transfer->exchange.messages != NULL;
        if (transfer->partial && status != WEFT_PENDING)
            shift_result(&transfer->op);
    }
    unlock();
    return status;
}

static int pack(const struct transfer *transfer) {
    int code = buffer_pack(&transfer->in);
    if (code == MPI_SUCCESS && transfer->copies_own_block)
        code =
            buffer_copy_block(&transfer->out, &transfer->in, weft_rank(transfer->sequence->team));
    return code || !transfer->out_is_input ? code : buffer_pack(&transfer->out);
}

int transfer_start(struct transfer *transfer, bool awaited) {
    int code = pack(transfer);
    if (code == MPI_SUCCESS && UNLIKELY(post(transfer, awaited) == WEFT_ERR_INVALID)) {
        /* Weft refuses buffers that overlap. MPI forbids them too, but often gets them right. */
        code = transfer_stage(transfer, true);
        code = code ? code : pack(transfer);
        if (code == MPI_SUCCESS && post(transfer, awaited) == WEFT_ERR_INVALID)
            code = error_code_for(WEFT_ERR_INVALID, weft_op_error(&transfer->op));
    }
    return code == MPI_SUCCESS ? code : sequence_abandon(transfer->sequence, code);
}

/* ---- Ending ---- */

bool transfer_has_ended(struct transfer *transfer) {
    struct exchange *exchange = &transfer->exchange;
    if (!transfer->posted || (transfer->args.kind && weft_test(&transfer->op) == WEFT_PENDING))
        return false;
    while (exchange->ended < exchange->count &&
           weft_test(&exchange->messages[exchange->ended].op) != WEFT_PENDING)
        exchange->ended++;
    return exchange->ended == exchange->count;
}

void transfer_wait(struct transfer *transfer) {
    for (unsigned turns = 0; !transfer_has_ended(transfer);)
        progress_turn(&turns);
}

static int code_of(const weft_op *op) {
    return LIKELY(op->status == WEFT_OK) ? MPI_SUCCESS
                                         : error_code_for(op->status, weft_op_error(op));
}

int transfer_finish(struct transfer *transfer) {
    const struct exchange *exchange = &transfer->exchange;
    int code = transfer->args.kind ? code_of(&transfer->op) : MPI_SUCCESS;
    code = code ? code : transfer->reducer.code;
    if (!exchange->messages)
        return code || !transfer->out_is_output ? code : buffer_unpack(&transfer->out);
    for (int index = 0; index < exchange->count && code == MPI_SUCCESS; index++) {
        const struct message *message = &exchange->messages[index];
        code = code_of(&message->op);
        if (code == MPI_SUCCESS && index < exchange->receives)
            code = buffer_unpack_block(&transfer->out, message->block, message->op.length);
    }
    return code;
}
