/* Datatypes, as buffers of Weft's. */
#include "frontend/ucp/request.h"

_Static_assert(sizeof(ucp_dt_iov_t) == sizeof(weft_iovec) &&
                   offsetof(ucp_dt_iov_t, length) == offsetof(weft_iovec, length),
               "UCP's pieces serve as Weft's");

static size_t total_length(const ucp_dt_iov_t *pieces, size_t count) {
    size_t length = 0;
    for (size_t i = 0; i < count; i++)
        length += pieces[i].length;
    return length;
}

struct staging *data_stage(struct request *request) {
    if (!(request->bits & REQUEST_STAGED))
        request->staging = (struct staging){0};
    request->bits |= REQUEST_STAGED;
    return &request->staging;
}

static ucs_status_t stage_bytes(struct request *request, size_t length) {
    request->buffer.base = data_stage(request)->bytes = malloc(length ? length : 1);
    request->buffer.length = length;
    request->buffer.layout = NULL;
    request->buffer.memory = WEFT_MEMORY_HOST;
    return request->buffer.base ? UCS_OK : UCS_ERR_NO_MEMORY;
}

/* A short send is packed at once, so that it needs nothing more of the client if it has to wait. */
static ucs_status_t describe_generic(struct request *request, ucp_datatype_t type,
                                     const void *buffer, size_t count, enum data_use use) {
    generic_describe(request, type, buffer, count, use == DATA_OUT);
    size_t length = request->buffer.length;
    if (use == DATA_IN || (use == DATA_OUT && length > SHORT_SEND_MAX))
        return UCS_OK;
    ucs_status_t status = stage_bytes(request, length);
    if (status != UCS_OK || use != DATA_OUT)
        return status;
    request->layout.pack(&request->staging.convertor, 0, request->buffer.base, length);
    return generic_finish(request);
}

ucs_status_t data_describe(struct request *request, const void *buffer, size_t count,
                           const ucp_request_param_t *param, enum data_use use) {
    ucp_datatype_t type = PARAM(param, UCP_OP_ATTR_FIELD_DATATYPE, datatype, ucp_dt_make_contig(1));
    ucs_memory_type_t memory = PARAM(param, UCP_OP_ATTR_FIELD_MEMORY_TYPE, memory_type, 0);
    request->buffer = (weft_buffer){.base = (void *)buffer};
    if (!memory_for(memory, &request->buffer.memory))
        return UCS_ERR_UNSUPPORTED;
    switch (type & UCP_DATATYPE_CLASS_MASK) {
    case UCP_DATATYPE_CONTIG:
        return __builtin_mul_overflow(count, type >> UCP_DATATYPE_SHIFT, &request->buffer.length)
                   ? UCS_ERR_INVALID_PARAM
                   : UCS_OK;
    case UCP_DATATYPE_IOV:
        if (use == DATA_IN_ONE_RUN) {
            data_stage(request)->pieces = buffer;
            return stage_bytes(request, total_length(buffer, count));
        }
        request->layout = (weft_layout){.size = sizeof(weft_layout),
                                        .kind = WEFT_LAYOUT_IOVEC,
                                        .pieces = buffer,
                                        .piece_count = count};
        request->buffer.layout = &request->layout;
        request->buffer.length = total_length(buffer, count);
        return UCS_OK;
    case UCP_DATATYPE_GENERIC:
        return describe_generic(request, type, buffer, count, use);
    default:
        return UCS_ERR_UNSUPPORTED;
    }
}

weft_status data_copy(ucp_worker_h worker, void *to, const void *from, size_t length) {
    if (length && worker->context.gpu && !worker->closing)
        return copier_copy(&worker->copier, worker->weft, to,
                           &(weft_buffer){.base = (void *)from, .length = length});
    if (length && !worker->context.gpu)
        memmove(to, from, length);
    return WEFT_OK;
}

ucs_status_t data_finish(struct request *request, uint64_t received) {
    struct staging *staging = &request->staging;
    ucs_status_t status = UCS_OK;
    if (received > request->buffer.length)
        received = request->buffer.length;
    if (staging->convertor.ops.finish) {
        if (staging->bytes && received)
            request->layout.unpack(&staging->convertor, 0, staging->bytes, received);
        status = generic_finish(request);
    }
    const char *from = staging->bytes;
    for (const ucp_dt_iov_t *piece = staging->pieces; piece && received; piece++) {
        size_t length = piece->length < received ? piece->length : received;
        if (status == UCS_OK)
            status = status_for(data_copy(request->worker, piece->buffer, from, length));
        from += length;
        received -= length;
    }
    free(staging->bytes);
    free(staging->header);
    weft_batch_close(staging->batch);
    return status;
}

ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr) {
    const void *buffer = FIELD(attr, UCP_DATATYPE_ATTR_FIELD_BUFFER, buffer, NULL);
    size_t count = FIELD(attr, UCP_DATATYPE_ATTR_FIELD_COUNT, count, 1);
    unsigned class = datatype & UCP_DATATYPE_CLASS_MASK;
    if (!(attr->field_mask & UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE))
        return UCS_OK;
    if (class == UCP_DATATYPE_CONTIG) {
        attr->packed_size = count * (datatype >> UCP_DATATYPE_SHIFT);
    } else if (class == UCP_DATATYPE_IOV && buffer) {
        attr->packed_size = total_length(buffer, count);
    } else if (class == UCP_DATATYPE_GENERIC &&
               (attr->field_mask & UCP_DATATYPE_ATTR_FIELD_BUFFER)) {
        attr->packed_size = generic_packed_size(datatype, buffer, count);
    } else {
        return UCS_ERR_INVALID_PARAM;
    }
    return UCS_OK;
}
