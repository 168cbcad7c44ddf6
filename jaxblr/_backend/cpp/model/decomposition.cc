// The operation of `_model/decomposition.py`, which explains it.
#include <numeric>

#include "linalg/dense.h"
#include "model/bidiagonal.h"

namespace jaxblr::INSTRUCTION_SET {
namespace {

using terms::Dense, terms::tabulate, terms::transposed, terms::operator*;

struct DecompositionArguments {
  const Call& call;
  single::RotationConstants rotation{call};
  double CONSTANT(rank_tolerance), CONSTANT(inverse_error), CONSTANT(newton_steps), CONSTANT(gap);
  Field R = call.argument<Field>(0);
  struct Stored {
    Field scale, root;
  } basis = call.argument<Stored>(1);
  struct Result {
    Field directions, inverse, log_volume, spectrum, images, left, reach, columns, resolved;
  } result = call.result<Result>();
  struct Saved {
    Field B, inverse, log_volume, spectrum, images;
  } saved = call.saved<Saved>();
};

// The numbers from 0 to n - 1, from the greatest key to the least. A NaN counts as 0.
std::vector<Index> by_falling_key(Index n, auto key) {
  std::vector<Index> order(n);
  std::iota(order.begin(), order.end(), 0);
  std::vector<double> keys(n);
  for (Index i = 0; i < n; i++) keys[i] = larger(key(i), 0.0);
  std::stable_sort(order.begin(), order.end(), [&](Index a, Index b) { return keys[a] > keys[b]; });
  return order;
}

// `_completed`. Each new row is what the others leave of the axis of which they leave the most.
void complete_rows(Dense& rows, auto given) {
  const Index d = rows.rows;
  Vector<double> taken(d);
  for (Index i = 0; i < d; i++)
    if (!given(i)) std::fill_n(rows[i], d, 0.0);
  add_squares<double>(d, 0, d, rows, taken.data());
  for (Index i = 0; i < d; i++) {
    if (given(i)) continue;
    double* row = rows[i];
    row[std::min_element(taken.data(), taken.data() + d) - taken.data()] = 1;
    for (int pass = 0; pass < 2; pass++)
      for (Index j = 0; j < d; j++)
        if (j != i) terms::add_row(d, -single::dot(row, rows[j], 0, d), rows[j], row);
    scale_row(row, 0, d, 1 / sqrt(single::dot(row, row, 0, d)));
    add_squares<double>(1, 0, d, {rows, i}, taken.data());
  }
}

// `_orthonormal`, for the rows [R z]. A row of z that has its full length is orthogonal already.
void make_orthonormal(Dense& top, Index d) {
  bool spoilt = false;
  for (Index i = 0; i < d; i++) {
    double *row = top[i], *z = row + d;
    spoilt |= row[i] != 0 && terms::inner(d, z, z) < 1 - 1e-12;
    if (!spoilt || row[i] == 0) continue;
    for (int pass = 0; pass < 2; pass++)
      for (Index j = 0; j < i; j++) {
        const double along = terms::inner(d, z, top[j] + d);
        for (Index c = 0; c < d; c++) {
          z[c] -= along * top[j][d + c];
          top[j][c] += along * row[c];
        }
      }
    const double length = sqrt(terms::inner(d, z, z));
    for (Index c = 0; c < d; c++) {
      row[c] *= length;
      z[c] /= length;
    }
  }
}

// I - A B.
Dense shortfall(const Dense& A, const Dense& B) {
  Dense rest = terms::identity(A.rows);
  add_product<double>(A.rows, A.rows, A.rows, transposed(A), B, rest, -1);
  return rest;
}

void decompose_member(const DecompositionArguments& a, const Members<double>& member) {
  const Index d = a.R.shape[0];
  Basis<double> T(d, a.basis.root);
  T.read(member, a.basis.scale, a.basis.root);
  const Index flats = T.flat_count;
  Dense R(d, d), columns(d, d);
  member.read(a.R, 0, d, d, R);
  T.adjoint(transposed(R), d, columns);
  const auto length = [&](Index j) { return sqrt(terms::inner(d, columns[j], columns[j])); };
  const auto order = by_falling_key(d, [&](Index j) { return T.flat(j) ? kInf : length(j); });
  Dense block = tabulate(d, 2 * d, [&](Index i, Index j) {
    return j < d ? columns[order[j]][i] : double(j - d == i);
  });
  Triangle<double> form(d, d);
  Reflector<double>(2 * d).absorb(form, block, d, a.rank_tolerance);
  make_orthonormal(form.top, d);

  // The rotations take the second matrix from the next whole vector on.
  const Index second = Dense::padded(d), count = d - flats;
  Dense rest(d, second + d);
  for (Index i = 0; i < count; i++) {
    std::copy_n(form.top[flats + i], d, rest[i]);
    std::copy_n(form.top[flats + i] + d, d, rest[i] + second);
  }
  Vector<double> norms(d), squares(d), spectrum(d);
  for (Index j = 0; j < d; j++) {
    norms[j] = j < flats ? 0 : length(order[j]);
    member.write(a.result.columns, terms::column_norm(rest, j), order[j]);
  }
  bool resolved = single::Rotation<double>(a.rotation, rest, d, true)(
      rest, count, norms.data(), a.rank_tolerance, squares.data());
  const auto ranking = by_falling_key(count, [&](Index i) { return squares[i]; });

  Dense right = terms::identity(d), left(d, d), F = terms::identity(d);
  for (Index i = 0; i < flats; i++) {
    std::copy_n(form.top[i], d, F[i]);
    std::copy_n(form.top[i] + d, d, left[i]);
    spectrum[i] = F[i][i] != 0;
  }
  for (Index i = flats; i < d; i++) {
    const double* row = rest[ranking[i - flats]];
    spectrum[i] = squares[ranking[i - flats]] == 0 ? 0 : terms::inner(d, row, row);
    for (Index j = 0; j < d; j++) right[i][j] = row[j] / sqrt(spectrum[i]);
    std::copy_n(row + second, d, left[i]);
  }
  complete_rows(right, [&](Index i) { return i < flats || spectrum[i] > 0; });
  complete_rows(left, [&](Index i) { return spectrum[i] > 0; });
  for (Index i = flats + 1; i < d && spectrum[i] > 0; i++) {  // `_separation`
    const double most = smaller(spectrum[i], spectrum[i - 1] * (1 - 2 * a.gap));
    scale_row(right[i], 0, d, sqrt(spectrum[i] / most));
    spectrum[i] = most;
  }
  Dense V = transposed(right);
  for (Index step = 0; step < a.newton_steps; step++)
    add_product<double>(d, d, d, transposed(V), shortfall(right, V), V);
  const Dense error = shortfall(right, V), sorted_inverse = right * F;

  LogSum<double> log_det;
  for (Index i = 0; i < d; i++) log_det.add(F[i][i] += F[i][i] == 0);
  const Dense sorted_B = terms::solved(F, std::move(V));
  Dense B(d, d), inverse(d, d), directions(d, d);
  for (Index i = 0; i < d; i++) {
    for (Index j = 0; j < d; j++) {
      B[order[i]][j] = sorted_B[i][j];
      inverse[i][order[j]] = sorted_inverse[i][j];
      resolved &= abs(error[i][j]) < a.inverse_error;
    }
  }
  T.add_applied(B, d, directions);
  Vector<double> x_norms(d), reach(d);
  add_squares<double>(d, 0, d, R, x_norms.data());
  for (Index i = 0; i < d; i++)
    for (Index j = 0; j < d; j++) reach[j] += x_norms[i] * directions[i][j] * directions[i][j];

  member.write(a.result.directions, 0, d, d, directions);
  member.write(a.result.left, 0, d, d, left);
  member.write(a.result.reach, 0, d, reach.data());
  member.write(a.result.resolved, resolved);
  member.write(a.saved.B, 0, d, d, B);
  const Dense images =
      tabulate(d, d, [&](Index i, Index j) { return left[j][i] * sqrt(spectrum[j]); });
  auto write_both = [&](const auto& out) {
    member.write(out.inverse, 0, d, d, inverse);
    member.write(out.log_volume, -log_det.value());
    member.write(out.spectrum, 0, d, spectrum.data());
    member.write(out.images, 0, d, d, images);
  };
  write_both(a.result);
  write_both(a.saved);
}

}  // namespace

void decompose(const Call& call) {
  const DecompositionArguments a{call};
  const double d = a.R.shape[0];
  for_ranges(call.threads, call.members, 1e4 + 20 * d * d * d, 1, [&] {
    return [&](Index first, Index last) {
      for (; first < last; first++) decompose_member(a, Members<double>(first, last));
    };
  });
}

}  // namespace jaxblr::INSTRUCTION_SET
