//! Sorts rows by time, in a few passes where their times are spread about evenly.

/// The most rows in a bucket that are put in order by insertion.
const FEW: u32 = 24;

/// The rows by time, ties in their present order.
pub fn by_time(times: &[i64]) -> Vec<u32> {
    let Some(&first) = times.first() else { return Vec::new() };
    let (least, most) = times.iter().fold((first, first), |(least, most), &time| (least.min(time), most.max(time)));
    let bits = |value: u64| u64::BITS - value.leading_zeros();
    let shift = bits(most.abs_diff(least)).saturating_sub(bits(times.len() as u64));
    let bucket = |time: i64| (time.wrapping_sub(least) as u64 >> shift) as usize;

    let mut starts = vec![0u32; bucket(most) + 1];
    times.iter().for_each(|&time| starts[bucket(time)] += 1);
    let (mut end, mut crowded) = (0, Vec::new());
    for start in &mut starts {
        if *start > FEW {
            crowded.push(end as usize..(end + *start) as usize);
        }
        end += std::mem::replace(start, end);
    }
    let mut rows = vec![0; times.len()];
    for (row, &time) in times.iter().enumerate() {
        let place = &mut starts[bucket(time)];
        rows[*place as usize] = row as u32;
        *place += 1;
    }
    if shift == 0 {
        return rows;
    }

    for bucket in crowded {
        rows[bucket].sort_by_key(|&row| times[row as usize]);
    }
    let mut latest = least;
    for next in 0..rows.len() {
        let (row, time) = (rows[next], times[rows[next] as usize]);
        if time < latest {
            let mut place = next;
            while place > 0 && times[rows[place - 1] as usize] > time {
                rows[place] = rows[place - 1];
                place -= 1;
            }
            rows[place] = row;
        }
        latest = latest.max(time);
    }
    rows
}
