// Argument checks. Every message names the operator, the argument, what came and what was expected.
#pragma once

#include <ATen/core/Tensor.h>

#include "cpu/common/engines.h"

namespace gradops {

using at::Tensor;

struct Argument {
  const char* name;
  const Tensor& tensor;
};

// An error about malformed indices whose message already names the argument at fault.
class BlamedIndices : public std::runtime_error {
 public:
  BlamedIndices(const std::string& subject, const std::string& fault)
      : std::runtime_error(subject + " " + fault), fault(fault) {}

  std::string fault;
};

// For indices that no engine checks: raises on the CPU, and trips an assertion on a GPU.
void require_indices(const Tensor& holds, const std::string& subject, const std::string& rule);

class Checks {
 public:
  explicit Checks(const char* op) : op(op) {}

  void strided(Argument argument) const;
  void floating(Argument argument) const;
  void rank(Argument argument, int64_t expected) const;
  void shape(Argument argument, c10::SymIntArrayRef expected) const;
  void same_dtype(Argument argument, Argument model) const;
  void same_device(Argument argument, Argument model) const;
  // Checks that `argument` has the shape, dtype and device of `model`.
  void like(Argument argument, Argument model) const;
  // A strided vector of int32 or int64, on the model's device.
  void index_vector(Argument argument, Argument model) const;
  // Returns `dim` as a non-negative number. A 0-D tensor counts as having one dim.
  int64_t dim(int64_t dim, Argument of) const;

  // Runs `body`, and names `indices` as the culprit if an engine finds indices malformed.
  template <class Body>
  auto blaming(const char* indices, Body body) const {
    try {
      return body();
    } catch (const cpu::MalformedIndices& error) {
      throw BlamedIndices(c10::str(op, ": ", indices), error.what());
    }
  }

  const char* const op;
};

}  // namespace gradops
