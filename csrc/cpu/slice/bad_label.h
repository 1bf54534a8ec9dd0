#pragma once

#include <stdexcept>

namespace gradops::cpu {

// Thrown for a label that is neither a class nor ignored. The message is that label.
class BadLabel : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace gradops::cpu
