/* From the arguments of an MPI collective to a transfer. What is declined here is either the same
 * at all members, or an error that the MPI reports before it communicates. */
#include "frontend/mpi/transfer.h"

static int describe_side(struct buffer *buffer, const struct side *side, int blocks) {
    return buffer_describe(buffer, side->base, side->count * blocks, side->type);
}

/* ---- Collectives that move blocks of one size ---- */

static int translate_bcast(struct transfer *transfer, const struct call *call, bool is_root) {
    transfer->out_is_input = is_root;
    transfer->out_is_output = !is_root;
    int code = describe_side(&transfer->out, &call->recv, 1);
    transfer->args.count = block_bytes(&transfer->out.only);
    return code;
}

/* For a member that has both sides. MPI forbids that their blocks differ. */
static int check_own_block(const struct transfer *transfer, uint64_t other_bytes) {
    if (transfer->args.count == other_bytes)
        return MPI_SUCCESS;
    return error_code_for(WEFT_ERR_MISMATCH,
                          "a collective's send count and type give a block of another size than "
                          "its receive count and type; both describe one rank's block");
}

static int translate_gather(struct transfer *transfer, const struct communicator *comm,
                            const struct call *call, bool receives) {
    const struct block *all = &transfer->out.only;
    int code = receives ? describe_side(&transfer->out, &call->recv, comm->size) : MPI_SUCCESS;
    struct side own = call->send;
    if (receives && own.base == MPI_IN_PLACE) {
        own = call->recv;
        own.base = displaced(own.base, comm->rank * own.count * all->type.extent);
    }
    code = code ? code : describe_side(&transfer->in, &own, 1);
    transfer->args.count = block_bytes(&transfer->in.only);
    return code || !receives ? code : check_own_block(transfer, block_bytes(all) / comm->size);
}

static int translate_scatter(struct transfer *transfer, const struct communicator *comm,
                             const struct call *call, bool is_root) {
    int code = is_root ? describe_side(&transfer->in, &call->send, comm->size) : MPI_SUCCESS;
    uint64_t sent = block_bytes(&transfer->in.only) / comm->size;
    if (is_root && call->recv.base == MPI_IN_PLACE) {
        transfer->args.flags = WEFT_IN_PLACE;
        transfer->args.count = sent;
        return code;
    }
    code = code ? code : describe_side(&transfer->out, &call->recv, 1);
    transfer->args.count = block_bytes(&transfer->out.only);
    return code || !is_root ? code : check_own_block(transfer, sent);
}

static int translate_alltoall(struct transfer *transfer, const struct communicator *comm,
                              const struct call *call) {
    int code = describe_side(&transfer->out, &call->recv, comm->size);
    transfer->args.count = block_bytes(&transfer->out.only) / comm->size;
    if (call->send.base == MPI_IN_PLACE) {
        transfer->args.flags = WEFT_IN_PLACE;
        transfer->out_is_input = true;
        return code;
    }
    code = code ? code : describe_side(&transfer->in, &call->send, comm->size);
    return code ? code : check_own_block(transfer, block_bytes(&transfer->in.only) / comm->size);
}

/* ---- Collectives with lists ---- */

static int translate_allgatherv(struct transfer *transfer, const struct communicator *comm,
                                const struct call *call) {
    int code = buffer_describe_list(&transfer->out, &call->recv, comm->size, NULL);
    if (code != MPI_SUCCESS)
        return code;
    const struct block *own = &transfer->out.blocks[comm->rank];
    code = call->send.base == MPI_IN_PLACE
               ? buffer_describe(&transfer->in, own->address, own->count, own->type.handle)
               : describe_side(&transfer->in, &call->send, 1);
    transfer->args.kind = WEFT_ALLGATHERV;
    transfer->args.flags = WEFT_BYTE_OFFSETS;
    transfer->args.count = block_bytes(&transfer->in.only);
    return code ? code : check_own_block(transfer, block_bytes(own));
}

/* Through the staging, a member's block for itself would be copied up to three times. */
static void spare_own_block(struct transfer *transfer, const struct call *call, int rank) {
    uint64_t *sent = &transfer->in.lengths[rank];
    uint64_t *received = &transfer->out.lengths[rank];
    transfer->copies_own_block =
        *sent && *sent == *received && call->send.base != call->recv.base && !job.may_have_gpu &&
        !(buffer_is_contiguous(&transfer->in) && buffer_is_contiguous(&transfer->out));
    if (transfer->copies_own_block)
        *sent = *received = 0;
}

static int translate_alltoallv(struct transfer *transfer, const struct communicator *comm,
                               const struct call *call) {
    transfer->out_is_input = call->send.base == MPI_IN_PLACE;
    transfer->args.kind = WEFT_ALLTOALLV;
    transfer->args.flags = WEFT_BYTE_OFFSETS | (transfer->out_is_input ? WEFT_IN_PLACE : 0);
    int code = buffer_describe_list(&transfer->out, &call->recv, comm->size, NULL);
    if (code != MPI_SUCCESS || transfer->out_is_input)
        return code;
    code = buffer_describe_list(&transfer->in, &call->send, comm->size, NULL);
    if (code == MPI_SUCCESS)
        spare_own_block(transfer, call, comm->rank);
    return code;
}

/* ---- Exchanges of messages ---- */

static int reserve_messages(struct exchange *exchange, int most) {
    exchange->messages = malloc(((size_t)most + 1) * sizeof *exchange->messages);
    return exchange->messages ? MPI_SUCCESS : MPI_ERR_NO_MEM;
}

static void add_send(struct exchange *exchange, int peer, int block, unsigned tag) {
    struct message *message = &exchange->messages[exchange->count++];
    message->peer = peer;
    message->block = block;
    message->tag = tag;
}

/* Before any send. */
static void add_receive(struct exchange *exchange, int peer, int block, unsigned tag) {
    add_send(exchange, peer, block, tag);
    exchange->receives++;
}

/* Only two members know each count of a gatherv or a scatterv, so all MPIs send each block by
 * itself. Programs have come to rely on that, and name a larger count than they receive. */
static int translate_rooted_list(struct transfer *transfer, const struct communicator *comm,
                                 const struct call *call) {
    bool gathers = call->kind == CALL_GATHER;
    bool is_root = comm->rank == call->root;
    const struct side *own_side = gathers ? &call->send : &call->recv;
    struct buffer *own = gathers ? &transfer->in : &transfer->out;
    struct buffer *list = gathers ? &transfer->out : &transfer->in;
    bool in_place = is_root && own_side->base == MPI_IN_PLACE;
    struct exchange *exchange = &transfer->exchange;
    transfer->args.kind = 0;
    int code = in_place ? MPI_SUCCESS : describe_side(own, own_side, 1);
    if (is_root)
        code = code ? code
                    : buffer_describe_list(list, gathers ? &call->recv : &call->send, comm->size,
                                           NULL);
    code = code ? code : reserve_messages(exchange, list->block_count + 1);
    if (code != MPI_SUCCESS)
        return code;
    if (!gathers && block_bytes(&own->only))
        add_receive(exchange, call->root, 0, 0);
    for (int rank = 0; rank < list->block_count; rank++)
        if (list->lengths[rank] && !(in_place && rank == comm->rank))
            (gathers ? add_receive : add_send)(exchange, rank, rank, 0);
    if (gathers && block_bytes(&own->only))
        add_send(exchange, call->root, 0, 0);
    return MPI_SUCCESS;
}

/* In a periodic dimension of one or two ranks, both neighbours are the same rank. So the tag tells
 * the direction. Between the ranks of a graph, several edges match in order. */
static int translate_neighbors(struct transfer *transfer, struct communicator *comm,
                               MPI_Comm handle, const struct call *call) {
    const struct neighbors *neighbors = communicator_neighbors(comm, handle);
    if (!neighbors)
        return DECLINED;
    bool gathers = call->kind == CALL_NEIGHBOR_ALLGATHER;
    int sources = neighbors->source_count;
    int destinations = neighbors->destination_count;
    struct exchange *exchange = &transfer->exchange;
    transfer->args.kind = 0;
    int code = buffer_describe_list(&transfer->out, &call->recv, sources, neighbors->sources);
    if (gathers && destinations)
        code = code ? code : describe_side(&transfer->in, &call->send, 1);
    else
        code = code ? code
                    : buffer_describe_list(&transfer->in, &call->send, destinations,
                                           neighbors->destinations);
    code = code ? code : reserve_messages(exchange, sources + destinations);
    if (code != MPI_SUCCESS)
        return code;
    for (int i = 0; i < sources; i++)
        if (neighbors->sources[i] != MPI_PROC_NULL)
            add_receive(exchange, neighbors->sources[i], i, neighbors->cartesian && i % 2 == 0);
    for (int i = 0; i < destinations; i++)
        if (neighbors->destinations[i] != MPI_PROC_NULL)
            add_send(exchange, neighbors->destinations[i], gathers ? 0 : i,
                     neighbors->cartesian && i % 2 == 1);
    return MPI_SUCCESS;
}

/* ---- Reductions ---- */

/* Sets the type and the reduction, or the reducer. */
static int choose_reducer(struct transfer *transfer, const struct call *call) {
    const struct basic_op *op = basic_op_of(call->op);
    const struct basic_type *basic = basic_type_of(call->recv.type);
    struct reducer *reducer = &transfer->reducer;
    /* Beyond the standard, each MPI has its own idea of which operations a type has. */
    if (!call->op || (op->handle && !(basic->reductions >> op->reduction & 1)) ||
        !datatype_read(call->recv.type, &reducer->type))
        return DECLINED;
    if (op->handle && basic->type) {
        transfer->args.type = basic->type;
        transfer->args.reduction = op->reduction;
        transfer->out.padded = basic->layout.size != basic->layout.extent;
        return MPI_SUCCESS;
    }
    /* The program may free its operation under a pending call, and only the MPI can hold it. */
    if (!job.reducers || transfer->outlasts_call || !reducer->type.size ||
        reducer->type.size > INT32_MAX)
        return DECLINED;
    reducer->op = call->op;
    transfer->args.reducer = (weft_reducer){reducer_apply, reducer, (uint64_t)reducer->type.size};
    return MPI_SUCCESS;
}

/* Weft's scan is inclusive, so each member passes its result on to the next. */
static int add_shift(struct transfer *transfer, const struct communicator *comm) {
    const struct datatype *type = &transfer->reducer.type;
    struct exchange *exchange = &transfer->exchange;
    transfer->args.kind = WEFT_SCAN;
    transfer->partial_size =
        transfer->args.count * (size_t)(transfer->out.padded ? type->extent : type->size);
    transfer->partial = malloc(transfer->partial_size + 1);
    if (!transfer->partial || reserve_messages(exchange, 2) != MPI_SUCCESS)
        return MPI_ERR_NO_MEM;
    if (comm->rank > 0)
        add_receive(exchange, comm->rank - 1, 0, 0);
    if (comm->rank < comm->size - 1)
        add_send(exchange, comm->rank + 1, 0, 0);
    return MPI_SUCCESS;
}

static int list_counts(struct transfer *transfer, const struct communicator *comm,
                       struct numbers counts, MPI_Count *total) {
    if (!counts.values)
        return DECLINED;
    transfer->counts = malloc((size_t)comm->size * sizeof *transfer->counts);
    if (!transfer->counts)
        return MPI_ERR_NO_MEM;
    *total = 0;
    for (int rank = 0; rank < comm->size; rank++) {
        if (number_at(counts, rank) < 0)
            return DECLINED;
        transfer->counts[rank] = (uint64_t)number_at(counts, rank);
        *total += number_at(counts, rank);
    }
    transfer->args.kind = WEFT_REDUCE_SCATTERV;
    transfer->args.in_blocks.counts = transfer->counts;
    transfer->args.count = transfer->counts[comm->rank];
    return MPI_SUCCESS;
}

static int translate_reduction(struct transfer *transfer, const struct communicator *comm,
                               const struct call *call) {
    const struct side *recv = &call->recv;
    bool scatters = call->kind == CALL_REDUCE_SCATTER;
    bool in_place = call->send.base == MPI_IN_PLACE;
    bool has_result = call->kind == CALL_REDUCE ? comm->rank == call->root
                                                : call->kind != CALL_EXSCAN || comm->rank > 0;
    if (in_place && call->kind == CALL_REDUCE && !has_result)
        return DECLINED;
    MPI_Count total = recv->count * (scatters ? comm->size : 1);
    transfer->args.count = (uint64_t)recv->count;
    int code = choose_reducer(transfer, call);
    if (recv->listed)
        code = code ? code : list_counts(transfer, comm, recv->counts, &total);
    code = code ? code
                : buffer_describe(&transfer->in, in_place ? recv->base : call->send.base, total,
                                  recv->type);
    if (has_result)
        code = code ? code
                    : buffer_describe(&transfer->out, recv->base, (MPI_Count)transfer->args.count,
                                      recv->type);
    if (call->kind == CALL_EXSCAN)
        code = code ? code : add_shift(transfer, comm);
    /* These results could arrive before the input in their place has been read. */
    if (transfer->in.data == transfer->out.data && (scatters || call->kind == CALL_EXSCAN))
        code = code ? code : buffer_stage(&transfer->out);
    return code;
}

/* ---- All kinds ---- */

static int translate(struct transfer *transfer, struct communicator *comm, MPI_Comm handle,
                     const struct call *call) {
    bool is_root = comm->rank == call->root;
    bool listed = call->send.listed || call->recv.listed;
    if (call->root < 0 || call->root >= comm->size)
        return DECLINED;
    switch (call->kind) {
    case CALL_BARRIER:
        return MPI_SUCCESS;
    case CALL_BCAST:
        return translate_bcast(transfer, call, is_root);
    case CALL_GATHER:
        return listed ? translate_rooted_list(transfer, comm, call)
                      : translate_gather(transfer, comm, call, is_root);
    case CALL_SCATTER:
        return listed ? translate_rooted_list(transfer, comm, call)
                      : translate_scatter(transfer, comm, call, is_root);
    case CALL_ALLGATHER:
        return listed ? translate_allgatherv(transfer, comm, call)
                      : translate_gather(transfer, comm, call, true);
    case CALL_ALLTOALL:
        return listed ? translate_alltoallv(transfer, comm, call)
                      : translate_alltoall(transfer, comm, call);
    case CALL_NEIGHBOR_ALLGATHER:
    case CALL_NEIGHBOR_ALLTOALL:
        return translate_neighbors(transfer, comm, handle, call);
    default:
        return translate_reduction(transfer, comm, call);
    }
}

int transfer_prepare(struct transfer *transfer, struct communicator *comm, MPI_Comm handle,
                     const struct call *call, bool outlasts_call) {
    memset(transfer, 0, offsetof(struct transfer, op.status));
    transfer->sequence = &comm->sequence;
    transfer->outlasts_call = outlasts_call;
    transfer->out_is_output = true;
    transfer->args.size = sizeof transfer->args;
    transfer->args.kind = (weft_collective_kind)call->kind;
    transfer->args.root = call->root;
    transfer->args.type = WEFT_U8;
    int code = translate(transfer, comm, handle, call);
    code = code ? code : transfer_stage(transfer, false);
    if (code == MPI_SUCCESS)
        return code;
    transfer_free(transfer);
    return code == DECLINED ? code : sequence_abandon(&comm->sequence, code);
}

void transfer_free(struct transfer *transfer) {
    buffer_free(&transfer->in);
    buffer_free(&transfer->out);
    free(transfer->exchange.messages);
    free(transfer->counts);
    free(transfer->partial);
}
