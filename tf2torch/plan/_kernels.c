/* Vector code for the steps that NumPy takes one element at a time. Optional: see kernels.py. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#define LINE 64 /* bytes in a cache line */

#ifdef __clang__
#define PICK(mask_type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(mask_type, a, b, ...) __builtin_shuffle(a, b, (mask_type){__VA_ARGS__})
#endif
#define UNROLLED _Pragma("GCC unroll 8")
#define INLINE static inline __attribute__((always_inline))

typedef uint32_t Words __attribute__((vector_size(16)));
typedef uint16_t Halves __attribute__((vector_size(16)));

/* Transposes 16 / size vectors. Interleaving the upper half with the lower, log2 times over, does that. */
INLINE void transpose_square(Words *rows, const int size) {
    const int lanes = 16 / size;
    UNROLLED for (int round = 1; round < lanes; round *= 2) {
        Words mixed[8];
        UNROLLED for (int row = 0; row < lanes / 2; row++) {
            Words a = rows[row], b = rows[row + lanes / 2];
            if (size == 4) {
                mixed[2 * row] = PICK(Words, a, b, 0, 4, 1, 5);
                mixed[2 * row + 1] = PICK(Words, a, b, 2, 6, 3, 7);
            } else {
                mixed[2 * row] = (Words)PICK(Halves, (Halves)a, (Halves)b, 0, 8, 1, 9, 2, 10, 3, 11);
                mixed[2 * row + 1] = (Words)PICK(Halves, (Halves)a, (Halves)b, 4, 12, 5, 13, 6, 14, 7, 15);
            }
        }
        UNROLLED for (int row = 0; row < lanes; row++) rows[row] = mixed[row];
    }
}

/* Turns up to LINE / size source rows into columns, so that each line of the target is written at once. */
INLINE void transpose_strip(char *out, Py_ssize_t stride, const char **rows, int count, Py_ssize_t width,
                            const int size) {
    const int lanes = 16 / size;
    Py_ssize_t at = 0;
    for (; count == LINE / size && at + lanes <= width; at += lanes) {
        Words squares[4][8];
        UNROLLED for (int square = 0; square < 4; square++) {
            UNROLLED for (int row = 0; row < lanes; row++)
                memcpy(&squares[square][row], rows[square * lanes + row] + at * size, 16);
            transpose_square(squares[square], size);
        }
        UNROLLED for (int row = 0; row < lanes; row++) {
            UNROLLED for (int square = 0; square < 4; square++)
                memcpy(out + (at + row) * stride + 16 * square, &squares[square][row], 16);
        }
    }
    for (; at < width; at++)
        for (int row = 0; row < count; row++) memcpy(out + at * stride + row * size, rows[row] + at * size, size);
}

static void transpose_plane(char *out, Py_ssize_t stride, const char *in, const Py_buffer *source, int axis) {
    Py_ssize_t position[PyBUF_MAX_NDIM] = {0}, left = 1, offset = 0;
    for (int inner = axis + 1; inner < source->ndim; inner++) left *= source->shape[inner];
    for (; left; out += LINE) {
        const char *rows[LINE / 2];
        int count = 0;
        for (; left && count < LINE / source->itemsize; left--) {
            rows[count++] = in + offset;
            for (int inner = source->ndim - 1; inner > axis; inner--) {
                offset += source->strides[inner];
                if (++position[inner] < source->shape[inner]) break;
                offset -= position[inner] * source->strides[inner];
                position[inner] = 0;
            }
        }
        if (source->itemsize == 4) transpose_strip(out, stride, rows, count, source->shape[axis], 4);
        else transpose_strip(out, stride, rows, count, source->shape[axis], 2);
    }
}

static void transpose_planes(char *out, const char *in, const Py_buffer *target, const Py_buffer *source, int depth,
                             int axis) {
    if (depth == axis) {
        transpose_plane(out, target->strides[axis], in, source, axis);
        return;
    }
    for (Py_ssize_t at = 0; at < source->shape[depth]; at++)
        transpose_planes(out + at * target->strides[depth], in + at * source->strides[depth], target, source,
                         depth + 1, axis);
}

/* The axis along which the source is packed, if the target is packed in all the axes after it. Else -1. */
static int packed_axis(const Py_buffer *target, const Py_buffer *source) {
    Py_ssize_t size = source->itemsize, stride = size;
    if ((size != 2 && size != 4) || target->itemsize != size || target->ndim != source->ndim) return -1;
    for (int axis = 0; axis < source->ndim; axis++)
        if (target->shape[axis] != source->shape[axis]) return -1;
    for (int axis = source->ndim - 1; axis > 0 && target->strides[axis] == stride; axis--) {
        if (source->strides[axis - 1] == size) return axis - 1;
        stride *= source->shape[axis];
    }
    return -1;
}

static int transpose(const Py_buffer *target, const Py_buffer *source) {
    int axis = packed_axis(target, source);
    if (axis >= 0) transpose_planes(target->buf, source->buf, target, source, 0, axis);
    return axis >= 0;
}

static int can_round(const Py_buffer *target, const Py_buffer *source) {
    return source->itemsize == 4 && source->len == 2 * target->len && PyBuffer_IsContiguous(source, 'C') &&
           PyBuffer_IsContiguous(target, 'C');
}

#define MAGNITUDE 0x7FFFFFFF
#define BFLOAT16_LIMIT 0x7F7F8000 /* the bits of the least float32 that rounds to infinity; NaN lies above */
#define FLOAT16_LIMIT 0x477FF000

/* Rounds to the nearest, and ties to even. Returns whether all results are finite. */
INLINE int round_to_bfloat16(char *restrict out, const char *restrict in, Py_ssize_t count) {
    uint32_t beyond = 0;
    for (Py_ssize_t at = 0; at < count; at++) {
        uint32_t bits;
        memcpy(&bits, in + 4 * at, 4);
        beyond |= BFLOAT16_LIMIT - 1 - (bits & MAGNITUDE);
        uint16_t half = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        memcpy(out + 2 * at, &half, 2);
    }
    return beyond <= MAGNITUDE;
}

/* Compilers turn a loop of fixed length into vector code even at -O2. */
INLINE int round_blocks(char *out, const char *in, Py_ssize_t count) {
    int is_finite = 1;
    for (; count >= 256; count -= 256, out += 2 * 256, in += 4 * 256) is_finite &= round_to_bfloat16(out, in, 256);
    return is_finite & round_to_bfloat16(out, in, count);
}

#ifdef __x86_64__
#include <immintrin.h>

__attribute__((target("avx2"))) static int round_blocks_avx2(char *out, const char *in, Py_ssize_t count) {
    return round_blocks(out, in, count);
}

/* Returns the largest magnitudes so far, as bits. */
__attribute__((target("avx2,f16c"))) INLINE __m256i round_eight(char *out, const char *in, __m256i largest) {
    __m256i bits = _mm256_loadu_si256((const __m256i *)in);
    _mm_storeu_si128((__m128i *)out, _mm256_cvtps_ph(_mm256_castsi256_ps(bits), _MM_FROUND_TO_NEAREST_INT));
    return _mm256_max_epi32(largest, _mm256_and_si256(bits, _mm256_set1_epi32(MAGNITUDE)));
}

__attribute__((target("avx2,f16c"))) static int round_to_float16(char *out, const char *in, Py_ssize_t count) {
    __m256i largest = _mm256_setzero_si256();
    for (; count >= 8; count -= 8, out += 2 * 8, in += 4 * 8) largest = round_eight(out, in, largest);
    char last_in[4 * 8] = {0}, last_out[2 * 8];
    memcpy(last_in, in, 4 * count);
    largest = round_eight(last_out, last_in, largest);
    memcpy(out, last_out, 2 * count);
    return !_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, _mm256_set1_epi32(FLOAT16_LIMIT - 1)));
}
#endif

static int to_float16(const Py_buffer *target, const Py_buffer *source) {
#ifdef __x86_64__
    /* Every processor with AVX2 has F16C, which older compilers cannot ask about. */
    if (can_round(target, source) && __builtin_cpu_supports("avx2"))
        return round_to_float16(target->buf, source->buf, source->len / 4);
#endif
    return 0;
}

static int to_bfloat16(const Py_buffer *target, const Py_buffer *source) {
    if (!can_round(target, source)) return 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return round_blocks_avx2(target->buf, source->buf, source->len / 4);
#endif
    return round_blocks(target->buf, source->buf, source->len / 4);
}

static PyObject *call(int (*kernel)(const Py_buffer *, const Py_buffer *), PyObject *arguments) {
    PyObject *into, *from;
    Py_buffer target, source;
    int is_done;
    if (!PyArg_ParseTuple(arguments, "OO", &into, &from)) return NULL;
    if (PyObject_GetBuffer(into, &target, PyBUF_STRIDED) < 0) return NULL;
    if (PyObject_GetBuffer(from, &source, PyBUF_STRIDED_RO) < 0) {
        PyBuffer_Release(&target);
        return NULL;
    }
    Py_BEGIN_ALLOW_THREADS
    is_done = kernel(&target, &source);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    return PyBool_FromLong(is_done);
}

static PyObject *call_transpose(PyObject *module, PyObject *arguments) { return call(transpose, arguments); }
static PyObject *call_to_float16(PyObject *module, PyObject *arguments) { return call(to_float16, arguments); }
static PyObject *call_to_bfloat16(PyObject *module, PyObject *arguments) { return call(to_bfloat16, arguments); }

static PyMethodDef functions[] = {
    {"transpose", call_transpose, METH_VARARGS, NULL},
    {"to_float16", call_to_float16, METH_VARARGS, NULL},
    {"to_bfloat16", call_to_bfloat16, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_kernels", NULL, 0, functions};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModuleDef_Init(&module); }
