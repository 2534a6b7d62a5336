// The part of XLA's foreign function interface that a handler needs, as its C ABI lays it out from version 0.3 on.
#pragma once

#include <cstddef>
#include <cstdint>

namespace anygemm::xla {

constexpr int major_version = 0, minor_version = 3;
constexpr int metadata_extension = 1, execute_stage = 3, internal_error = 13;
constexpr std::uint32_t fits_command_buffers = 1;

struct Extension;
struct Error;

// Every record but the smallest starts with this.
struct Header {
    std::size_t size;
    Extension* extension;
};

struct Version {
    Header header;
    int major, minor;
};

struct Metadata {
    std::size_t size;
    Version version;
    std::uint32_t traits;
    std::int64_t state_type;
};

struct Extension {
    std::size_t size;
    int type;
    Extension* next;
    Metadata* metadata;  // Only where `type` says so.
};

struct NewError {
    Header header;
    const char* message;
    int code;
};

// A question about the running computation, which XLA answers in `value`.
template <class Value>
struct Query {
    Header header;
    void* context;
    Value value;
};

struct Api {
    Header header;
    Version version;
    const void* internals;
    Error* (*new_error)(NewError*);
    void* before_stream[3];
    Error* (*get_stream)(Query<std::uintptr_t>*);
    void* before_device[12];
    Error* (*get_device)(Query<std::int32_t>*);
};

struct Array {
    Header header;
    int type;
    std::uintptr_t data;
};

struct Arrays {
    Header header;
    std::int64_t count;
    int* kinds;
    Array** items;
};

struct Number {
    int type;
    const std::int64_t* value;
};

struct Attributes {
    Header header;
    std::int64_t count;
    int* kinds;
    void** names;
    Number** items;
};

struct Frame {
    Header header;
    const Api* api;
    void* context;
    int stage;
    Arrays arguments, results;
    Attributes attributes;
};

}  // namespace anygemm::xla
